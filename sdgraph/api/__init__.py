"""What a caller asks for, and how pictures are labelled. No torch."""
