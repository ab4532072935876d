"""What the lowerings to MACE and to Barracuda share. Both keep an image's channels last."""
