"""What the lowerings to other runtimes' ops share. Those keep an image's channels last."""
