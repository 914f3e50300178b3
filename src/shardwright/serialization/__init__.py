"""`torch.save` and safetensors files, read and written without torch."""
