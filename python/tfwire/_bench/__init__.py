"""The measurements of `tfwire bench`. Its options are in `tfwire._cli.bench`."""
