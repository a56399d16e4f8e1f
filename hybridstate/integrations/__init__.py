"""Other projects' interfaces. Each is imported only on demand."""
