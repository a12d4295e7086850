package workload

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/nlpodyssey/gopickle/pytorch"
	"github.com/nlpodyssey/gopickle/types"
	"github.com/sbinet/npyio"

	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/safetensors"
)

// The functions of this file decode binary files to the values that JSON gives, with tensors among them.

const npyMagic = "\x93NUMPY"

// npyScalarBytes is more than a NumPy file of one number takes.
const npyScalarBytes = 256

// tensorOrNumber returns a tensor without dimensions as its number, as of a layer or of experts.
// It reads only a tensor that may be one.
func tensorOrNumber(mayBeScalar bool, read func() (array, error)) any {
	if mayBeScalar {
		if a, err := read(); err == nil && len(a.shape) == 0 {
			return json.Number(fmt.Sprint(a.values[0]))
		}
	}
	return tensor{read}
}

// elementReaders take little-endian elements.
var elementReaders = map[dtype.Type]func([]byte) float64{
	dtype.U8:   func(b []byte) float64 { return float64(b[0]) },
	dtype.I8:   func(b []byte) float64 { return float64(int8(b[0])) },
	dtype.U16:  func(b []byte) float64 { return float64(binary.LittleEndian.Uint16(b)) },
	dtype.I16:  func(b []byte) float64 { return float64(int16(binary.LittleEndian.Uint16(b))) },
	dtype.U32:  func(b []byte) float64 { return float64(binary.LittleEndian.Uint32(b)) },
	dtype.I32:  func(b []byte) float64 { return float64(int32(binary.LittleEndian.Uint32(b))) },
	dtype.U64:  func(b []byte) float64 { return float64(binary.LittleEndian.Uint64(b)) },
	dtype.I64:  func(b []byte) float64 { return float64(int64(binary.LittleEndian.Uint64(b))) },
	dtype.BF16: func(b []byte) float64 { return float64(dtype.FromBF16(binary.LittleEndian.Uint16(b))) },
	dtype.F16:  func(b []byte) float64 { return float64(dtype.FromF16(binary.LittleEndian.Uint16(b))) },
	dtype.F32:  func(b []byte) float64 { return float64(math.Float32frombits(binary.LittleEndian.Uint32(b))) },
	dtype.F64:  func(b []byte) float64 { return math.Float64frombits(binary.LittleEndian.Uint64(b)) },
}

// unpack reads elements without gaps, of a type that is named as in safetensors.
func unpack(data []byte, typeName string, shape []int, columnMajor bool) (array, error) {
	element, _ := dtype.Parse(typeName)
	read, size := elementReaders[element], element.Size()
	if read == nil {
		return array{}, fmt.Errorf("its elements are %s, but must be little-endian integers or floats", typeName)
	}
	strides, stride := make([]int, len(shape)), 1
	for i := range shape {
		d := len(shape) - 1 - i
		if columnMajor {
			d = i
		}
		strides[d], stride = stride, stride*shape[d]
	}
	a, err := gather(shape, strides, 0, len(data)/size, func(i int) float64 { return read(data[i*size:]) })
	if element == dtype.U16 || element == dtype.U32 || element == dtype.U64 {
		a.none = read(bytes.Repeat([]byte{0xff}, size))
	}
	return a, err
}

// numPyType names a type such as "<u2", or "uint16", as safetensors does. It leaves others as they are.
func numPyType(name string) string {
	if len(name) == 3 && (name[0] == '<' || name[0] == '|') {
		return strings.ToUpper(name[1:2]) + strconv.Itoa(8*int(name[2]-'0'))
	}
	return strings.NewReplacer("uint", "U", "int", "I").Replace(name)
}

// recoverAs turns a panic of a decoder, which is how they meet some damaged files, into an error.
func recoverAs(err *error, what string) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("it is damaged, or is not %s: %v", what, cause)
	}
}

func decodeNumPy(data []byte) (a array, err error) {
	defer recoverAs(&err, "a NumPy array")
	rest := bytes.NewReader(data)
	npy, err := npyio.NewReader(rest)
	if err != nil {
		return a, fmt.Errorf("the NumPy array's header cannot be read: %w", err)
	}
	header := npy.Header.Descr
	return unpack(data[len(data)-rest.Len():], numPyType(header.Type), header.Shape, header.Fortran)
}

// withSafetensors shows see an object with the file's tensors.
func withSafetensors(path string, see func(any) error) error {
	file, err := safetensors.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	object := map[string]any{}
	for _, info := range file.Tensors() {
		object[info.Name] = tensorOrNumber(len(info.Shape) == 0, func() (array, error) {
			t, err := file.Read(info.Name)
			if err != nil {
				return array{}, err
			}
			return unpack(t.Data, info.TypeName, info.Shape, false)
		})
	}
	return see(object)
}

// withArchive shows see what torch.save or numpy.savez wrote.
func withArchive(path string, see func(any) error) error {
	archive, err := zip.OpenReader(path)
	if err != nil {
		return fmt.Errorf("it starts as the files of torch.save do, but is cut short or damaged: %w", err)
	}
	defer archive.Close()
	if slices.ContainsFunc(archive.File, func(f *zip.File) bool { return strings.HasSuffix(f.Name, "data.pkl") }) {
		value, err := decodeTorch(path)
		if err != nil {
			return err
		}
		return see(value)
	}
	object := map[string]any{}
	for _, member := range archive.File {
		if name, isNumPy := strings.CutSuffix(member.Name, ".npy"); isNumPy {
			object[name] = tensorOrNumber(member.UncompressedSize64 <= npyScalarBytes, func() (array, error) {
				data, err := fs.ReadFile(archive, member.Name)
				if err != nil {
					return array{}, err
				}
				return decodeNumPy(data)
			})
		}
	}
	if len(object) == 0 {
		return errors.New("it is a zip archive, but not one of torch.save or numpy.savez: unpack it first")
	}
	return see(object)
}

// decodeTorch runs none of the file's code: the unpickler knows only containers, numbers and tensors.
func decodeTorch(path string) (value any, err error) {
	defer recoverAs(&err, "a file of torch.save")
	if value, err = pytorch.Load(path); err != nil {
		return nil, fmt.Errorf("it cannot be read as a file of torch.save that holds only lists, dicts and tensors: %w", err)
	}
	return fromPickle(value, 0), nil
}

func fromPickle(value any, depth int) any {
	const deepest = 16 // a pickle may hold itself
	if depth > deepest {
		return nil
	}
	object, list := map[string]any{}, []any{}
	switch value := value.(type) {
	case int, float64:
		return json.Number(fmt.Sprint(value))
	case string:
		return value
	case *pytorch.Tensor:
		return tensorOrNumber(len(value.Size) == 0, func() (array, error) { return fromTorch(value) })
	case *types.Dict:
		for _, entry := range *value {
			object[fmt.Sprint(entry.Key)] = fromPickle(entry.Value, depth+1)
		}
		return object
	case *types.OrderedDict:
		for key, entry := range value.Map {
			object[fmt.Sprint(key)] = fromPickle(entry.Value, depth+1)
		}
		return object
	case *types.Tuple:
		return fromPickle((*types.List)(value), depth)
	case *types.List:
		for _, item := range *value {
			list = append(list, fromPickle(item, depth+1))
		}
		return list
	}
	return nil
}

func fromTorch(t *pytorch.Tensor) (array, error) {
	switch storage := t.Source.(type) {
	case *pytorch.ByteStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.CharStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.ShortStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.IntStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.LongStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.BFloat16Storage:
		return fromStorage(t, storage.Data)
	case *pytorch.HalfStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.FloatStorage:
		return fromStorage(t, storage.Data)
	case *pytorch.DoubleStorage:
		return fromStorage(t, storage.Data)
	}
	return array{}, errors.New("its elements are neither integers nor floats")
}

func fromStorage[T uint8 | int8 | int16 | int32 | int64 | float32 | float64](t *pytorch.Tensor, data []T) (array, error) {
	if len(t.Stride) != len(t.Size) {
		return array{}, fmt.Errorf("a tensor has the shape %v but the strides %v", t.Size, t.Stride)
	}
	return gather(t.Size, t.Stride, t.StorageOffset, len(data), func(i int) float64 { return float64(data[i]) })
}
