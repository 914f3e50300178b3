"""One module for each way that DeepSpeed lays tensors out in files. `detect.read_contents` picks among them."""
