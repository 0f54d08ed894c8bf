"""Hugging Face's image and text models, as modules from a tensor to logits."""

from torch import Tensor, nn
from torch.nn import functional as F
lazy from transformers import AutoModel, AutoModelForImageClassification


class PretrainedImages(nn.Module):
    """Images are resized to ``size``, unless that is 0."""

    def __init__(self, name: str, classes: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.model = AutoModelForImageClassification.from_pretrained(
            name, num_labels=classes, ignore_mismatched_sizes=True
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model(F.interpolate(images, self.size, mode="bilinear") if self.size else images).logits


class PretrainedTexts(nn.Module):
    """A linear head on the mean of an encoder's states. Word embeddings are frozen, since a few thousand texts leave
    most of them unseen."""

    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.encoder.get_input_embeddings().requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != self.encoder.config.pad_token_id
        states = self.encoder(input_ids=ids, attention_mask=mask.long())[0]
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
