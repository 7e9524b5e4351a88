"""What a run tells of itself: events and reports. No torch."""
