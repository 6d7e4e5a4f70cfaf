"""The end of a process: however it is told to go, its runs finish, hand over, or say why they were cut off."""
