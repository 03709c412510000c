import torch


def captured(step, warm_up):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return graph, result
