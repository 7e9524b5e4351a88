"""One folder for each family of devices."""
