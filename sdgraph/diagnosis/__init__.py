"""Known failures, their causes and their fixes. Private."""
