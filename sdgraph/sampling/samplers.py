"""The samplers' names. It imports nothing heavy, so flags can be checked against it."""

# Ours, and what A1111 calls each in PNG text and in its API.
SAMPLERS = {
    "ddim": "DDIM",
    "plms": "PLMS",
    "dpm": "DPM-Solver++",
    "dpmpp_2m": "DPM++ 2M",
    "euler": "Euler",
    "euler_a": "Euler a",
    "lms": "LMS",
}
TAKE_KARRAS = ("dpmpp_2m", "euler", "euler_a", "lms")  # the others have a grid of their own
