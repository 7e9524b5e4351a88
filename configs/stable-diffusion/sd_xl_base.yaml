# SDXL base and its fine-tunes.
model:
  target: sgm.models.diffusion.DiffusionEngine
  params:
    scale_factor: 0.13025

    network_config:
      target: sgm.modules.diffusionmodules.openaimodel.UNetModel
      params:
        model_channels: 320
        channel_mult: [1, 2, 4]
        num_res_blocks: 2
        attention_resolutions: [2, 4]
        transformer_depth: [1, 2, 10]
        num_head_channels: 64
        use_linear_in_transformer: true
        context_dim: 2048
        num_classes: sequential
        adm_in_channels: 2816
        in_channels: 4
        out_channels: 4

    first_stage_config:
      target: sgm.models.autoencoder.AutoencoderKL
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

    conditioner_config:
      target: sgm.modules.GeneralConditioner
      params:
        emb_models:
          - target: sgm.modules.encoders.modules.FrozenCLIPEmbedder
            input_key: txt
            params: {layer: hidden, layer_idx: 11}
          - target: sgm.modules.encoders.modules.FrozenOpenCLIPEmbedder2
            input_key: txt
            params: {arch: ViT-bigG-14, layer: penultimate, always_return_pooled: true, legacy: false}
          - target: sgm.modules.encoders.modules.ConcatTimestepEmbedderND
            input_key: original_size_as_tuple
            params: {outdim: 256}
          - target: sgm.modules.encoders.modules.ConcatTimestepEmbedderND
            input_key: crop_coords_top_left
            params: {outdim: 256}
          - target: sgm.modules.encoders.modules.ConcatTimestepEmbedderND
            input_key: target_size_as_tuple
            params: {outdim: 256}

    denoiser_config:
      target: sgm.modules.diffusionmodules.denoiser.DiscreteDenoiser
      params:
        num_idx: 1000
        scaling_config: {target: sgm.modules.diffusionmodules.denoiser_scaling.EpsScaling}
        discretization_config: {target: sgm.modules.diffusionmodules.discretizer.LegacyDDPMDiscretization}
