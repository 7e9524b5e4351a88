"""The ComfyUI nodes. They use only sdgraph's public names, and can be imported only inside ComfyUI."""
