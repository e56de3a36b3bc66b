"""CofStacks's part: when stacks are sampled, and the rows that they become."""
