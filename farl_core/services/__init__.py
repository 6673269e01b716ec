"""What the method needs from outside itself: HTTP, outside models and threads."""
