"""The fields that we use of TensorFlow's and Waymo's messages, with the same numbers and wire types.

They live in a private pool, so Waymo's own package can be imported beside them, and they are built at import, since
generated modules work only with a protobuf at least as new as their compiler. Enums are read as int32.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is "NUMBER NAME TYPE". TYPE[] is repeated, and TYPE[packed] is also written packed.
_SCHEMA = {
    # tf.Example. On the wire, a map is a list of entries.
    "BytesList": ["1 value bytes[]"],
    "FloatList": ["1 value float[packed]"],
    "Int64List": ["1 value int64[packed]"],
    "Feature": ["1 bytes_list BytesList", "2 float_list FloatList", "3 int64_list Int64List"],
    "FeatureEntry": ["1 key string", "2 value Feature"],
    "Features": ["1 feature FeatureEntry[]"],
    "Example": ["1 features Features"],
    # Scenario
    "MapPoint": ["1 x double", "2 y double"],
    "LaneCenter": ["2 type int32", "8 polyline MapPoint[]"],
    "RoadLine": ["1 type int32", "2 polyline MapPoint[]"],
    "StopSign": ["2 position MapPoint"],
    "Area": ["1 polygon MapPoint[]"],
    "MapFeature": [
        "3 lane LaneCenter",
        "4 road_line RoadLine",
        "5 road_edge RoadLine",
        "7 stop_sign StopSign",
        "8 crosswalk Area",
        "9 speed_bump Area",
        "10 driveway Area",
    ],
    "TrafficSignalLaneState": ["2 state int32", "3 stop_point MapPoint"],
    "DynamicMapState": ["1 lane_states TrafficSignalLaneState[]"],
    "ObjectState": [
        "2 center_x double",
        "3 center_y double",
        "5 length float",
        "6 width float",
        "8 heading float",
        "9 velocity_x float",
        "10 velocity_y float",
        "11 valid bool",
    ],
    "Track": ["2 object_type int32", "3 states ObjectState[]"],
    "RequiredPrediction": ["1 track_index int32"],
    "Scenario": [
        "2 tracks Track[]",
        "5 scenario_id string",
        "6 sdc_track_index int32",
        "7 dynamic_map_states DynamicMapState[]",
        "8 map_features MapFeature[]",
        "10 current_time_index int32",
        "11 tracks_to_predict RequiredPrediction[]",
    ],
    # The challenge
    "OccupancyFlowTaskConfig": [
        "1 num_past_steps int32",
        "2 num_future_steps int32",
        "3 num_waypoints int32",
        "4 cumulative_waypoints bool",
        "5 grid_height_cells int32",
        "6 grid_width_cells int32",
        "7 sdc_y_in_grid int32",
        "8 sdc_x_in_grid int32",
        "9 pixels_per_meter float",
        "10 agent_points_per_side_length int32",
        "11 agent_points_per_side_width int32",
        "12 normalize_sdc_yaw bool",
    ],
    "Waypoint": [
        "1 observed_vehicles_occupancy bytes",
        "2 occluded_vehicles_occupancy bytes",
        "3 all_vehicles_flow bytes",
    ],
    "ScenarioPrediction": ["1 scenario_id string", "2 waypoints Waypoint[]"],
    "ChallengeSubmission": [
        "1 account_name string",
        "2 unique_method_name string",
        "3 authors string[]",
        "4 affiliation string",
        "5 description string",
        "6 method_link string",
        "7 scenario_predictions ScenarioPrediction[]",
        "8 uses_lidar_data bool",
        "9 uses_camera_data bool",
        "10 uses_public_model_pretraining bool",
        "11 public_model_names string[]",
        "12 num_model_parameters string",
    ],
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="womd.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in map(str.split, fields):
            kind, repeated, packing = declared.partition("[")
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if packing == "packed]":
                field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build_pool()


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Example = _message_class("Example")
Scenario = _message_class("Scenario")
OccupancyFlowTaskConfig = _message_class("OccupancyFlowTaskConfig")
ScenarioPrediction = _message_class("ScenarioPrediction")
ChallengeSubmission = _message_class("ChallengeSubmission")
