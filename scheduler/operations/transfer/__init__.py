"""Events as JSON files: hookcron's own export, and the list that WP-CLI prints."""
