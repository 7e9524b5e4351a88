"""Requests, model options, prompt syntax and the parameters text of pictures. This package never imports torch."""
