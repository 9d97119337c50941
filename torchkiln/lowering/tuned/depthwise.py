class Depthwise:
    @classmethod
    def match(cls, node, machine):
        return None
