"""Input for tf.data: streams from other processes, and prefetching to a device.

Importing this imports TensorFlow and calls `tfwire.register()`, which also gives the tf.data service
its `data_transfer_protocol="wire"`.
"""

import tfwire
from tfwire.data._prefetch import prefetch_to_device
from tfwire.data._stream import StreamDataset

__all__ = ["StreamDataset", "prefetch_to_device"]

tfwire.register()
