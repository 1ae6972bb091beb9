"""What runs only in the workers, one for each rank."""
