"""Each way to install, and the first command after it."""
