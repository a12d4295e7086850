package safetensors

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

const (
	indexName  = "model.safetensors.index.json"
	singleName = "model.safetensors"
)

// OpenCheckpoint opens a Hugging Face checkpoint as one File. The path is its directory, its index
// (any name that ends in .json) or its only safetensors file.
func OpenCheckpoint(path string) (*File, error) {
	f, err := openCheckpoint(path)
	if err != nil {
		return nil, fmt.Errorf("safetensors: %w", err)
	}
	return f, nil
}

func openCheckpoint(path string) (*File, error) {
	if stat, err := os.Stat(path); err == nil && stat.IsDir() {
		if path, err = findCheckpoint(path); err != nil {
			return nil, err
		}
	}
	if filepath.Ext(path) != ".json" {
		return open(path)
	}
	shardOf, err := readIndex(path)
	if err != nil {
		return nil, err
	}
	f := &File{path: path, entries: make(map[string]entry, len(shardOf))}
	if err := f.addShards(shardOf); err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

func findCheckpoint(dir string) (string, error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	var names []string
	for _, file := range files {
		if file.Name() == indexName || filepath.Ext(file.Name()) == ".safetensors" {
			names = append(names, file.Name())
		}
	}
	for _, name := range []string{singleName, indexName} {
		if slices.Contains(names, name) {
			return filepath.Join(dir, name), nil
		}
	}
	if len(names) == 0 {
		return "", fmt.Errorf("%s has neither %s nor %s, nor any other .safetensors file", dir, singleName, indexName)
	}
	if len(names) != 1 {
		return "", fmt.Errorf("%s has neither %s nor %s, and %d other .safetensors files: name the file or index to read",
			dir, singleName, indexName, len(names))
	}
	return filepath.Join(dir, names[0]), nil
}

// readIndex returns the name of each tensor's shard.
func readIndex(path string) (map[string]string, error) {
	source, _, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.NewDecoder(io.LimitReader(source, maxHeaderBytes)).Decode(&index); err != nil {
		return nil, fmt.Errorf("%s is not a checkpoint index: %w", path, err)
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%s is not a checkpoint index: it has no weight_map; name the checkpoint's directory", path)
	}
	return index.WeightMap, nil
}

func (f *File) addShards(shardOf map[string]string) error {
	opened := map[string]*File{}
	for _, name := range slices.Sorted(maps.Keys(shardOf)) {
		shardName := shardOf[name]
		if opened[shardName] == nil {
			if !filepath.IsLocal(shardName) {
				return fmt.Errorf("shard %q is outside the checkpoint's directory", shardName)
			}
			shard, err := open(filepath.Join(filepath.Dir(f.path), shardName))
			if err != nil {
				return fmt.Errorf("the shard of tensor %q: %w", name, err)
			}
			opened[shardName], f.shards = shard, append(f.shards, shard.shards...)
		}
		e, ok := opened[shardName].entries[name]
		if !ok {
			return fmt.Errorf("the index puts tensor %q in %s, which does not hold it", name, shardName)
		}
		f.entries[name] = e
	}
	return nil
}
