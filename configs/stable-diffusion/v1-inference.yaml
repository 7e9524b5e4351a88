# Stable Diffusion 1.x and its fine-tunes.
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
        model_channels: 320
        channel_mult: [1, 2, 4, 4]
        num_res_blocks: 2
        attention_resolutions: [1, 2, 4]
        transformer_depth: 1
        use_spatial_transformer: true
        in_channels: 4
        out_channels: 4
        image_size: 32
        legacy: false
        context_dim: 768
        num_heads: 8

    first_stage_config:
      target: ldm.models.autoencoder.AutoencoderKL
      params:
        embed_dim: 4
        lossconfig: {target: torch.nn.Identity}
        ddconfig:
          ch: 128
          ch_mult: [1, 2, 4, 4]
          num_res_blocks: 2
          attn_resolutions: []
          z_channels: 4
          double_z: true
          in_channels: 3
          out_ch: 3
          resolution: 256

    cond_stage_config:
      target: ldm.modules.encoders.modules.FrozenCLIPEmbedder
