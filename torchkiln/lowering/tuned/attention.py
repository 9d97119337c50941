class FusedAttention:
    @classmethod
    def match(cls, node, machine):
        return None
