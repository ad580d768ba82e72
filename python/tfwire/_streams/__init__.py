"""The sending and the receiving end of a stream, for programs without TensorFlow."""

from tfwire._streams.publisher import Publisher
from tfwire._streams.subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
