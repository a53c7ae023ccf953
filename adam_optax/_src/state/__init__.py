"""Reading and editing Adam's state wherever it lies in a chain or a wrapper."""
