"""What the method needs from outside itself: HTTP, outside models, threads and progress bars."""
