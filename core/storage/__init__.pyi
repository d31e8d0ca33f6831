from .records import (
    load_record as load_record,
    load_state as load_state,
    save_record as save_record,
    save_state as save_state,
)
