"""How much work a batch is: its samples, its tokens and its FLOPs."""
