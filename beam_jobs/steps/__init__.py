"""What workers do in a build."""
