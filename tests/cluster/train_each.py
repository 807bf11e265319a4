import json
import sys

import bertjax


def outcome(config):
    try:
        model = bertjax.train(config)
    except bertjax.BertjaxError as error:
        return str(error)
    return model.embed(["where is my card"])[0].tolist()


if __name__ == "__main__":
    print("\n" + json.dumps([outcome(config) for config in json.loads(sys.argv[1])]))
