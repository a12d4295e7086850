"""The library's errors name settings and calls as its Go does. This gives them the names that they have here."""

import re

_RENAMED = {
    "Combine was called before BindWeights, and the batch had LateWeights": "topk_weights is missing: give it to the "
    "dispatch or to the combine",
    "the batch's Experts": "topk_ids", "the batch's Tokens": "x", "Tokens": "x", "Weights": "topk_weights",
    "y overlaps": "out overlaps", "y is": "out is", "overlaps y without being y": "overlaps out without being out",
    "In": "input", "Out": "output", "BindOut": "combine", "RowGradients": "row_values", "Element": "dtype",
    "DispatchAlong": "its routes", "in Devices": "in net_devices", "check Devices": "check net_devices",
    "cpu.Device.Threads": "threads", "package p2p": "an Endpoint",
}  # fmt: skip
_RESPELT = (
    "Abandon Activate Addend Agree Alignment AllGather Barrier Broadcast Channels Combine CombineWire Devices Discard "
    "Experts Hidden InFlight Layers Layout Mask MaxLocalExperts MaxRanks MaxTokens Members MinReplicas MostTokens Name "
    "Outputs Placement Quorum Receive ReceiveBroadcast Route RowBytes ScaleBytes ScaleLayout Scales Secret SendCombine "
    "SlabRows Spare SpreadOverAll StagingBytes StreamOnly Sync Tag Timeout TopK ValidTokens Value Ways Wire Workers"
)
_NAMES = {**_RENAMED, **{name: re.sub("(?<=.)(?=[A-Z])", "_", name).lower() for name in _RESPELT.split()}}
# A word in quotes is the caller's own, such as the name of a group.
_WORDS = re.compile(rf'"[^"]*"|\b(?:{"|".join(map(re.escape, sorted(_NAMES, key=len, reverse=True)))})\b')


def in_python(text: str) -> str:
    return _WORDS.sub(lambda found: _NAMES.get(found[0], found[0]), text)
