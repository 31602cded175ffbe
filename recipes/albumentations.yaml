# Your own images, augmented by an albumentations pipeline in the form that `albumentations.to_dict` gives.
#   lightning-reg run albumentations data.path=photos/
extends: image
regularize:
  rand_augment: null
  albumentations:
    transform:
      __class_fullname__: Compose
      transforms:
        - {__class_fullname__: Affine, scale: [0.85, 1.15], rotate: [-15, 15], p: 0.5}
        - {__class_fullname__: RandomBrightnessContrast, p: 0.5}
        - {__class_fullname__: CoarseDropout, p: 0.25}
