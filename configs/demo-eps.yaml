# The demo model's eps variant, ckpt/demo-eps.safetensors. It serves the self-test, and draws no good picture.
model:
  target: ldm.models.diffusion.ddpm.LatentDiffusion
  params:
    parameterization: eps
    timesteps: 1000
    linear_start: 0.00085
    linear_end: 0.012
    scale_factor: 0.18215
    conditioning_key: crossattn
    channels: 4
    use_ema: false

    unet_config:
      target: ldm.modules.diffusionmodules.openaimodel.UNetModel
      params:
        model_channels: 32
        channel_mult: [1, 2, 3]
        num_res_blocks: 1
        attention_resolutions: [2, 4]
        transformer_depth: 1
        use_spatial_transformer: true
        in_channels: 4
        out_channels: 4
        image_size: 16
        legacy: false
        context_dim: 64
        num_head_channels: 32
        use_linear_in_transformer: true

    first_stage_config:
      target: ldm.models.autoencoder.AutoencoderKL
      params:
        embed_dim: 4
        lossconfig: {target: torch.nn.Identity}
        ddconfig:
          ch: 32
          ch_mult: [1, 1, 1, 1]
          num_res_blocks: 0
          attn_resolutions: []
          z_channels: 4
          double_z: true
          in_channels: 3
          out_ch: 3
          resolution: 128

    cond_stage_config:
      target: ldm.modules.encoders.modules.FrozenOpenCLIPEmbedder
      params: {layer: penultimate}

# What a request gets when it doesn't say. Any model's yaml may have this section.
sdgraph:
  note: This model draws only noise. It is there for sdgraph selftest; choose demo for pictures.
  size: 128
  scale: 3.0
  prompt: a red circle on a white background
  vocabulary: red green blue yellow circle square triangle white black
