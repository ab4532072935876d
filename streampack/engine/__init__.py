"""The engine that moves every weight byte."""
