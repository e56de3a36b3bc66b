"""What we say of a run: the sentences, each framework's terms, and the step that puts them together."""
