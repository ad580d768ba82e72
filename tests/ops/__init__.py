"""The ops of tfwire.collectives."""
