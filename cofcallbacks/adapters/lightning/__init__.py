"""Lightning's Trainer, in either package."""
