"""What the callbacks add to a recording: one probe a file, with the parts that only it uses."""
