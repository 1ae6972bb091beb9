"""What the tests share. The ranks import it too."""
