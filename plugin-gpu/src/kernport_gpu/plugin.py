"""What this package adds to kernport."""
