"""Stages wired into text-to-image and image-to-image. Private."""
