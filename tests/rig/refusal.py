class Refusal(Exception):
    def __init__(self, code, message="refused by the rig", status=400):
        self.code, self.message, self.status = code, message, status
