"""Models by name: torchvision, timm, Hugging Face and Python factories behind one interface."""
