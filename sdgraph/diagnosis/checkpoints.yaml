# The fields and the pattern syntax are described in catalogue.py.
- kind: ckpt_bad_download
  title: The checkpoint is cut short, a web page or a git-LFS pointer
  cause: The file is not a complete checkpoint. The download stopped early, or saved a web page or a git-LFS pointer.
  fix: Download the raw file again (or run `git lfs pull`), and compare its size or SHA-256 with the publisher's.
  phases: [load]
  signs:
    - failed finding central directory|invalid header or archive is corrupted
    - invalid load key, '[v<]'|version https://git-lfs|git.lfs pointer|without having git.lfs|unsupported operand (118|60)\b
    - pickle exhausted before|compressed file ended before the end
    - file not fully covered
    - unexpected eof, expected \d|consistency check failed. file should be of size
    - (checkpoint|\.ckpt|\.safetensors) ~ (is|was|looks|seems) (like |to be )?(truncated|incomplete|corrupt|empty|cut short|an? (html|web) page)
  strong_hints:
    - metadata_?incomplete_?buffer|incomplete metadata|header.?too.?(large|small)|invalid.?header.?(length|deserialization)
    - error while deserializing header|pytorchstreamreader failed (reading|locating)|invalid json in header
    - file might be corrupted|storage has wrong (byte )?size
  hints:
    - ran out of input|pickle data was truncated|not a zip file && torch\.load|serialization\.py|ckpt|checkpoint|safetensors|load ~ model
    - eoferror. ran out of input|pickle data was truncated|badzipfile|invalid load key, '\\x00'|(sha256|checksum|hash) ~ (mismatch|does not ~ match) ~ (model|ckpt|checkpoint)
    - unable to load weights from (pytorch )?checkpoint|config file at ~ is not a valid json
  context:
    - \.ckpt|serialization\.py

- kind: ckpt_wrong_file
  title: The file is not a full model
  cause: >-
    The path does not exist, or names something other than the loader expects: a LoRA, a VAE, a lone UNet, or a
    safetensors file read as a pickle.
  fix: Give the path of a full single-file checkpoint as --ckpt. Pass a LoRA with --lora and a VAE with --vae.
  phases: [load]
  signs:
    - (seems|appears|looks) (to be|like) an? (lora|vae|embedding|controlnet|textual)|is an? (lora|vae)\b ~ not a
    - (no such file or directory|filenotfounderror) ~ \.(ckpt|safetensors)\b|\.(ckpt|safetensors)'? (does not exist|not found)
    - value not in list. (ckpt|unet|vae|lora|clip|control_net)_name|no checkpoints found|no such modeling files are available
    - checkpoint does not contain a valid (clip|text encoder)
  strong_hints:
    - hfvalidationerror|repo id must (be in the form|use alphanumeric)|is not a local folder and is not a valid model
    - could not (detect|recognize|determine) (the )?model type|do not have clip state dict|failed to recognize model type|(doesn't|does not) contain a model
    - invalid load key, '(?![v<]'|\\x00')|invalid magic number; corrupt
    - clip input is invalid. none|invalid lora checkpoint
    - expected \W{1,3}\w{1,30}'[^\n]{0,300}, but only [^\n]{0,300} were passed
    - no file named (model_index|diffusion_pytorch_model)
  hints:
    - does not appear to have a file named|not a valid model\b(?! identifier)|(unexpected|unknown|unrecogni[sz]ed) ~ (model|checkpoint|lora) (format|type)
    - keyerror. 'state_dict'|weights for this component appear to be missing|unsupported operand \d

- kind: ckpt_pickle_globals
  title: The checkpoint names Python classes
  cause: The .ckpt file is a pickle that names classes, often Lightning's, which a safe loader refuses or cannot import.
  fix: >-
    Load the file with sdgraph, which reads its tensors without running its code, or use a .safetensors copy. Don't
    turn weights_only off for a file that you do not trust.
  phases: [load]
  signs:
    - unsupported (global|class)|not an allowed global|add_safe_globals|global '[^'\n]{1,120}' is forbidden
    - (no module named|can't get attribute) ' && find_class|unpickler\.load
  strong_hints:
    - no module named '(pytorch_lightning|lightning)'
    - the file may be malicious
  hints:
    - weights only load failed|can't get attribute '\w{1,60}' on <module

- kind: config_mismatch
  title: The yaml belongs to another model
  cause: >-
    The config does not describe this checkpoint. Another family's yaml gives size mismatches; the wrong one of eps
    and v prediction loads cleanly and gives noise or washed-out pictures.
  fix: >-
    Pass the checkpoint's own yaml with --config: v2-inference-v.yaml for SD 2's 768 models, v2-inference.yaml for
    its 512 base models, v1-inference.yaml for SD 1.
  phases: [load, output]
  signs:
    - (looks like|is) an? (v|eps)\W(prediction )? ~ but ~ (yaml|config)
  strong_hints:
    - size mismatch for \S|copying a param with shape|expected shape ~ but got ~ size
    - expected input\[[\d, ]{1,30}\] to have [4589] channels, but got [4589] channels
    - missing key (unet_config|network_config|cond_stage_config|conditioner_config)|has the config param .addition_embed_type
  hints:
    - (image|picture|output|result|sample)s? ~ (is|are|was|were|comes? out|came out|looks?( like)?) (\w{1,12} ){0,2}(noise|static|garbage|washed.out|brown|deep.fried)\b
    - (produc\w{1,3}|generat\w{1,3}|gives?|get|getting|got|outputs?) (only|pure|just|nothing but) (\w{1,12} )?(noise|static|garbage)\b
    - \bv.pred|\bv.param|v2-inference|\b768-v && ruined|garbage|washed|blobs?\b|noisy|(pure|only|just|produced?s?) noise
    - (wrong|without its|mismatched) ~ \b(yaml|config)\b && checkpoint|ckpt|\bv.pred
    - mat1 and mat2 shapes cannot be multiplied \(\d{1,6}x(768|1024|2048) and (768|1024|2048)x
    - error\(s\) in loading state_dict for (latentdiffusion|diffusionengine)
    - argument of type 'nonetype' is not iterable && added_cond_kwargs
    - pipeline\.__init__\(\) got an unexpected keyword argument '(text_encoder|tokenizer)_2'

- kind: addon_mismatch
  title: An add-on belongs to another model family
  cause: >-
    Two parts disagree on a width. Likely a ControlNet, LoRA, embedding, VAE or text encoder was made for another family
    (SD 1, SD 2, SDXL, FLUX) than the checkpoint.
  fix: Remove the add-ons one at a time, and replace the one at fault with its version for this checkpoint's family.
  signs:
    - mat1 and mat2 shapes cannot be multiplied \(\d{1,6}x(16|64|768|1024|1280|1664|2048|2304|2560|2816|4096) and (64|768|1024|1280|2048|2560|2816|4096)x
    - &addon_shape size mismatch for \S{0,200}(lora|_ip\.|image_proj|proj\.weight ~ ipadapter)|\.weight shape '\[[\d, ]{1,30}\]' is invalid for input
    - expected input\[[\d, ]{1,30}\] to have (4 channels, but got 16|16 channels, but got 4) channels
    - target modules ~ not found in the base model|did you try using a controlnet for sdxl
    - must specify y if and only if|size of tensor a \((768|1024|1280|2048)\) must match the size of tensor b \((768|1024|1280|2048)\) at non-singleton dimension 1
    - controlnet model ~ is not compatible with sd model|models and clips are mixed
  hints:
    - lora key not loaded
  context: [*addon_shape]

- kind: ckpt_key_layout
  title: Missing or unexpected keys
  cause: >-
    The tensors are stored under other names than the loader expects: no state_dict wrapper, an extra prefix, or a
    position_ids buffer that is obsolete or was spoilt by merging.
  fix: >-
    Load the file with sdgraph, which accepts these layouts and ignores position_ids. If tensors are really missing,
    get a complete copy of the checkpoint, or supply the VAE with --vae.
  phases: [load, output]
  strong_hints:
    - (unexpected|missing) key\(s\) in state_dict
    - keyerror. '(cond_stage_model|first_stage_model|model\.diffusion_model|conditioner|text_model|model_ema)\.
    - state_dict. should be empty at this point|because the following keys are missing|keys have not been correctly ~ renamed
  hints:
    - keyerror. 'state_dict'|keyerror. '[\w.]{1,120}\.(weight|bias)'
    - position.ids && merg|float|broken|wrong|ignored|unexpected
    - (tokens?|words?) ~ (ignored|weakened) && merg
    - cannot copy out of meta tensor
    - (keyerror. |^)'(decoder|encoder|first_stage_model|cond_stage_model)\.[\w.]{1,80}\.(weight|bias)'
  unless:
    - size mismatch for \S

- kind: hub_access
  title: The Hugging Face Hub refuses the download
  cause: The model is likely gated, private or gone, or its name is misspelt.
  fix: >-
    Check the name, accept the licence on the model's page and run `hf auth login`. Or download the file another way
    and give its path as --ckpt.
  phases: [load]
  signs:
    - gated ?repo|repositorynotfounderror|repository not found for url|localtokennotfounderror|access to model ~ is restricted
    - \b40[13] client error|\b401 unauthorized|\b403 forbidden && huggingface|hf_hub

- kind: hub_access
  title: The Hugging Face Hub cannot be reached
  cause: A file is not in the local cache and could not be fetched, likely because of the network, a proxy or a gated model.
  fix: >-
    Check the connection and the proxy, unset HF_HUB_OFFLINE, and log in if the model is gated. Or download the model
    another way and give its path as --ckpt.
  phases: [load]
  signs:
    - couldn't connect to 'https://(huggingface|hf)|localentrynotfounderror|offlinemodeisenabled|outgoing traffic has been disabled
    - host='[\w.-]{0,40}(huggingface|hf)\.co' ~ (max retries|timed out)|cannot find the requested files in the (local|disk) cache
    - model is not cached locally|\b429 client error ~ huggingface
  hints:
    - can't load (the )?(tokenizer|config\w{0,7}|model|feature extractor|image processor) (for|of) '
    - certificate.verify.failed|proxyerror|name resolution && huggingface|hf_hub
