import json
import sys

import bertjax


def outcome(config):
    stop_at = config.pop("stop_at", None)
    try:
        model = bertjax.train(config, callbacks=[lambda event: event.step == stop_at] if stop_at else [])
    except bertjax.BertjaxError as error:
        return str(error)
    return model.embed(["where is my card"])[0].tolist()


if __name__ == "__main__":
    print("\n" + json.dumps([outcome(config) for config in json.loads(sys.argv[1])]))
