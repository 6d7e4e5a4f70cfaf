"""What the operating system and the interpreter need: forks, signals, platforms, imports and logs."""
