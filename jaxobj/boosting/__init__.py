"""Where objectives meet trees: rounds, step rules, models and their files."""
