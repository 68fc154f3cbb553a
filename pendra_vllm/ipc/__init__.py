"""What engines and commands share with the keeper: its protocol, its client, the home folder."""
