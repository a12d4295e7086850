package mesh

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// A frame is the body's length (4 bytes, little-endian), the topic's (1 byte), the topic and the body.
const (
	frameHead = 5
	// MaxTopic is the longest topic.
	MaxTopic = 255
	// MaxBody is the largest control message.
	MaxBody = 16 << 20
)

// The mesh's own topics.
const (
	topicHello   = "hello"
	topicWelcome = "welcome"
	topicReady   = "ready"
	topicFailed  = "failed"
	topicProbe   = "probe"
	topicBlocked = "blocked"
	topicAlive   = "alive"
	topicLeaving = "leaving"
	topicBye     = "bye"
	topicDropped = "dropped"
)

func appendFrame(to []byte, topic string, body []byte) []byte {
	to = binary.LittleEndian.AppendUint32(to, uint32(len(body)))
	return append(append(append(to, byte(len(topic))), topic...), body...)
}

func readFrame(r io.Reader) (topic string, body []byte, err error) {
	var head [frameHead]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return "", nil, err
	}
	bodyBytes, topicBytes := int(binary.LittleEndian.Uint32(head[:])), int(head[4])
	if bodyBytes > MaxBody {
		return "", nil, fmt.Errorf("a control message of %d bytes is over the limit of %d", bodyBytes, MaxBody)
	}
	rest := make([]byte, topicBytes+bodyBytes)
	if _, err := io.ReadFull(r, rest); err != nil {
		return "", nil, err
	}
	return string(rest[:topicBytes]), rest[topicBytes:], nil
}

// Encode returns the JSON of a message. Its type must be one that always encodes.
func Encode(message any) []byte {
	body, _ := json.Marshal(message)
	return body
}

func writeJSON(w io.Writer, topic string, message any) error {
	_, err := w.Write(appendFrame(nil, topic, Encode(message)))
	return err
}

func readJSON(r io.Reader, topic string, message any) error {
	got, body, err := readFrame(r)
	if err != nil {
		return err
	}
	if got != topic {
		return fmt.Errorf("got a %q message in place of %q", got, topic)
	}
	return json.Unmarshal(body, message)
}
