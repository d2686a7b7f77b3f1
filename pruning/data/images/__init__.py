"""Image files, with class folders, masks or boxes as their labels."""
