class Winograd:
    @classmethod
    def match(cls, node, machine):
        return None
