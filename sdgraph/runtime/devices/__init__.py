"""What differs between devices. Private."""
